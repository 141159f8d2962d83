"""Prediction with a trained model: encoding, postprocessing, backends, run files and export."""
