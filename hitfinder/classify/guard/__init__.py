"""The model-free veto guard: it counts significant features that nothing but a crystal explains."""
