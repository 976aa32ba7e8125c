"""What replay adds to the fault benchmark."""
