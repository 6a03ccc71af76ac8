"""Time real steps under several settings, for `weights_device="auto"` and `profile`."""
