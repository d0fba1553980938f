"""Try a study's edits outside its prompts: on other questions, formats and text."""
