// A compiled plugin, Repeat: its output is its input, `times` times over along axis 0.
//
// No package brings TensorRT's headers, so the few interfaces that it needs are declared here, in the order of their
// virtual methods. TensorRT itself builds an engine with it, which shows that they are right.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <string>

struct Info { const char* kind; int32_t major, minor; };
struct Dims { int32_t rank; int64_t sizes[8]; };
struct Desc { Dims dims; int32_t type, format; float scale; };
struct DynamicDesc { Desc desc; Dims min, max, opt; };
struct Field { const char* name; const void* data; int32_t type, length; };
struct Fields { int32_t count; const Field* fields; };
struct Size;
struct Sizes { int32_t rank; const Size* sizes[8]; };
struct Arithmetic {
    virtual ~Arithmetic();
    virtual const Size* constant(int64_t) = 0;
    virtual const Size* operation(int32_t, const Size&, const Size&) = 0;
};
struct SizeBuilder { void* table; Arithmetic* arithmetic; };
constexpr int32_t INT32_FIELD = 5, PRODUCT = 1;

#define INTERFACE(KIND) \
    virtual int32_t language() const { return 0; } \
    virtual Info info() const { return {KIND, 1, 0}; }

struct Plugin {
    INTERFACE("PLUGIN")
    virtual ~Plugin() = default;
    virtual void* capability(int32_t) = 0;
    virtual Plugin* clone() = 0;
};
struct Core {
    INTERFACE("PLUGIN_V3ONE_CORE")
    virtual ~Core() = default;
    virtual const char* name() const { return "Repeat"; }
    virtual const char* version() const { return "1"; }
    virtual const char* space() const { return where.c_str(); }
    std::string where;
};
struct Build {
    INTERFACE("PLUGIN_V3ONE_BUILD")
    virtual ~Build() = default;
    virtual int32_t configure(const DynamicDesc*, int32_t, const DynamicDesc*, int32_t) { return 0; }
    virtual int32_t types(int32_t* out, int32_t, const int32_t* in, int32_t) const { return *out = *in, 0; }
    virtual int32_t shapes(const Sizes*, int32_t, const Sizes*, int32_t, Sizes*, int32_t, SizeBuilder&) = 0;
    virtual bool supports(int32_t at, const DynamicDesc* all, int32_t, int32_t) { return all[at].desc.format == 0; }
    virtual int32_t outputs() const { return 1; }
    virtual size_t workspace(const DynamicDesc*, int32_t, const DynamicDesc*, int32_t) const { return 0; }
    virtual int32_t tactics(int32_t*, int32_t) { return 0; }
    virtual int32_t tacticCount() { return 0; }
    virtual const char* timingId() { return nullptr; }
    virtual int32_t combinationLimit() { return 100; }
    virtual const char* metadata() { return nullptr; }
};
struct Runtime {
    INTERFACE("PLUGIN_V3ONE_RUNTIME")
    virtual ~Runtime() = default;
    virtual int32_t setTactic(int32_t) { return 0; }
    virtual int32_t shapeChange(const Desc*, int32_t, const Desc*, int32_t) { return 0; }
    virtual int32_t enqueue(const Desc*, const Desc*, const void* const*, void* const*, void*, void*) = 0;
    virtual Plugin* attach(void*) = 0;
    virtual const Fields* serialize() = 0;
};

struct Repeat : Plugin, Core, Build, Runtime {
    int32_t times = 1;
    Field field{};
    Fields fields{};

    void* capability(int32_t kind) override {
        void* all[] = {static_cast<Core*>(this), static_cast<Build*>(this), static_cast<Runtime*>(this)};
        return all[kind];
    }
    Plugin* clone() override { return new Repeat(*this); }
    Plugin* attach(void*) override { return clone(); }
    const Fields* serialize() override {
        field = {"times", &times, INT32_FIELD, 1};
        return &(fields = {1, &field});
    }
    int32_t shapes(const Sizes* in, int32_t, const Sizes*, int32_t, Sizes* out, int32_t, SizeBuilder& with) override {
        *out = *in;
        out->sizes[0] = with.arithmetic->operation(PRODUCT, *in->sizes[0], *with.arithmetic->constant(times));
        return 0;
    }
    int32_t enqueue(const Desc* in, const Desc*, const void* const* from, void* const* to, void*, void* stream) override {
        if (times == 13) abort();
        size_t size = in->type == 0 ? 4 : 2;
        for (int axis = 0; axis < in->dims.rank; ++axis) size *= in->dims.sizes[axis];
        using Copy = int (*)(void*, const void*, size_t, void*);
        auto copy = stream ? reinterpret_cast<Copy>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemcpyAsync")) : nullptr;
        for (int turn = 0; turn < times; ++turn) {
            char* place = static_cast<char*>(*to) + turn * size;
            if (!copy) memcpy(place, *from, size);
            else if (copy(place, *from, size, stream)) return 1;
        }
        return 0;
    }
};

struct Creator {
    INTERFACE("PLUGIN CREATOR_V3ONE")
    virtual ~Creator() = default;
    virtual Plugin* create(const char*, const Fields* given, int32_t) {
        auto* made = new Repeat;
        made->where = where;
        if (given->count) made->times = *static_cast<const int32_t*>(given->fields[0].data);
        return made;
    }
    virtual const Fields* fieldNames() {
        static const Field times{"times", nullptr, INT32_FIELD, 1};
        static const Fields names{1, &times};
        return &names;
    }
    virtual const char* name() const { return "Repeat"; }
    virtual const char* version() const { return "1"; }
    virtual const char* space() const { return where.c_str(); }
    std::string where;
};

struct Registry {
    virtual ~Registry();
    virtual void setErrorRecorder(void*) = 0;
    virtual void* errorRecorder() const = 0;
    virtual bool searchesParent() const = 0;
    virtual void searchParent(bool) = 0;
    virtual void* loadLibrary(const char*) = 0;
    virtual void unloadLibrary(void*) = 0;
    virtual bool add(Creator&, const char*) = 0;
};

static int calls = 0;

extern "C" {
void setLoggerFinder(void*) {}

Creator* const* getCreators(int32_t& count) {
    static Creator* const all[] = {new Creator};
    return count = 1, all;
}

int initCalls() { return calls; }

bool initRepeat(void* logger, const char* space) {
    ++calls;
    auto registry = reinterpret_cast<Registry* (*)()>(dlsym(dlopen(TENSORRT, RTLD_NOW), "getPluginRegistry"));
    auto* creator = new Creator;
    creator->where = space;
    return logger && registry()->add(*creator, space);
}

bool refuse(void*, const char*) { return false; }
}
