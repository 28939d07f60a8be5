"""What the front ends share to import a model that another tool quantized."""
