"""Records results: what a program makes of its models and then prints, saves or ends with."""
