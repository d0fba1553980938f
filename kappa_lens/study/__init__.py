"""The main job, composed from the public stages."""
