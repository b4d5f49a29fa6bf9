// A compiled V2 plugin, RepeatV2: its output is its input, `times` times over along axis 0.
// It needs the headers of the TensorRT that is to run it. With -DSKIPS_LAST it leaves the last copy out.
#include <NvInfer.h>
#include <cstring>
#include <dlfcn.h>
#include <string>

using namespace nvinfer1;

namespace {
using Copy = int (*)(void*, const void*, size_t, cudaStream_t);

class Repeat : public IPluginV2DynamicExt {
public:
    explicit Repeat(int32_t times) : times_(times) {}
    const char* getPluginType() const noexcept override { return "RepeatV2"; }
    const char* getPluginVersion() const noexcept override { return "1"; }
    const char* getPluginNamespace() const noexcept override { return space_.c_str(); }
    void setPluginNamespace(const char* space) noexcept override { space_ = space; }
    int32_t getNbOutputs() const noexcept override { return 1; }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    void destroy() noexcept override { delete this; }
    size_t getSerializationSize() const noexcept override { return sizeof times_; }
    void serialize(void* buffer) const noexcept override { std::memcpy(buffer, &times_, sizeof times_); }
    IPluginV2DynamicExt* clone() const noexcept override { return new Repeat(*this); }
    DataType getOutputDataType(int32_t, const DataType* in, int32_t) const noexcept override { return *in; }
    DimsExprs getOutputDimensions(int32_t, const DimsExprs* in, int32_t, IExprBuilder& build) noexcept override {
        DimsExprs out = *in;
        out.d[0] = build.operation(DimensionOperation::kPROD, *in->d[0], *build.constant(times_));
        return out;
    }
    bool supportsFormatCombination(int32_t at, const PluginTensorDesc* all, int32_t, int32_t) noexcept override {
        bool is_float = all[0].type == DataType::kFLOAT || all[0].type == DataType::kHALF;
        return is_float && all[at].type == all[0].type && all[at].format == TensorFormat::kLINEAR;
    }
    void configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*, int32_t) noexcept override {}
    size_t getWorkspaceSize(const PluginTensorDesc*, int32_t, const PluginTensorDesc*, int32_t) const noexcept override { return 0; }
    int32_t enqueue(const PluginTensorDesc* in, const PluginTensorDesc*, const void* const* inputs, void* const* outputs,
                    void*, cudaStream_t stream) noexcept override {
        static auto copy = reinterpret_cast<Copy>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyDtoDAsync_v2"));
        size_t bytes = in->type == DataType::kHALF ? 2 : 4;
        for (int32_t axis = 0; axis < in->dims.nbDims; ++axis) bytes *= in->dims.d[axis];
        int32_t copies = times_;
#ifdef SKIPS_LAST
        --copies;
#endif
        for (int32_t at = 0; at < copies; ++at)
            if (copy(static_cast<char*>(*outputs) + at * bytes, *inputs, bytes, stream)) return 1;
        return 0;
    }

private:
    int32_t times_;
    std::string space_;
};

class Creator : public IPluginCreator {
public:
    const char* getPluginName() const noexcept override { return "RepeatV2"; }
    const char* getPluginVersion() const noexcept override { return "1"; }
    const char* getPluginNamespace() const noexcept override { return space_.c_str(); }
    void setPluginNamespace(const char* space) noexcept override { space_ = space; }
    const PluginFieldCollection* getFieldNames() noexcept override { return &fields_; }
    IPluginV2* createPlugin(const char*, const PluginFieldCollection* given) noexcept override {
        return new Repeat(*static_cast<const int32_t*>(given->fields[0].data));
    }
    IPluginV2* deserializePlugin(const char*, const void* data, size_t) noexcept override {
        int32_t times;
        std::memcpy(&times, data, sizeof times);
        return new Repeat(times);
    }

private:
    PluginField field_{"times", nullptr, PluginFieldType::kINT32, 1};
    PluginFieldCollection fields_{1, &field_};
    std::string space_;
};

PluginRegistrar<Creator> registrar;
}  // namespace
