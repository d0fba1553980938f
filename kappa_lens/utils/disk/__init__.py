"""Files: safe writing, stored formats and their migrations, the cache, and downloads."""
