"""Keep the fast paths exact under a user's own hooks."""
