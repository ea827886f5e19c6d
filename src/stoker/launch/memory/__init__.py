"""How much memory llama.cpp takes for a model, on each device."""
