"""Run a batch's last tokens again with an edit or a patch."""
