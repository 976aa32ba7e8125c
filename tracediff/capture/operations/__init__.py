"""The operations of a framework, with their operands and their lines of source."""
