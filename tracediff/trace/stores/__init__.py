"""Where a trace's files lie: in a folder or a zip, on this machine or at a URL."""
