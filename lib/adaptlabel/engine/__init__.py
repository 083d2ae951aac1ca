"""The adaptation loop that the server, the command line and the simulator share."""
