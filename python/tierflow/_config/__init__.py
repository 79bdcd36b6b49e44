"""The settings, as users write them in Python or in a DeepSpeed file."""
