"""Check whether a model will work (models.py), and that kvpack is right and fast on this device (checkup.py)."""
