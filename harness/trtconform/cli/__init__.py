"""The trtconform command."""
