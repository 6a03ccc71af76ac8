"""Choose the settings that are left to "auto", and time real steps for that and for `profile`."""
