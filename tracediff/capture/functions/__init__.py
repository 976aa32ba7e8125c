"""Records a model that is written as plain functions over arrays, as if it had modules."""
