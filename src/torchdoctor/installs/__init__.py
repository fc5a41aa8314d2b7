"""Finds torch installs, and loads each into the model as its host would."""
