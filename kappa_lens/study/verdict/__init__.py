"""Put a study's finding in plain words."""
