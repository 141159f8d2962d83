"""Feature distillation of large frozen image encoders into one small student encoder."""
