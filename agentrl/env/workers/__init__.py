"""Worker processes, for environments, gateway functions and single functions such as graders."""
