"""The user's project: its git repository, asv.conf.json, packages and build steps."""
