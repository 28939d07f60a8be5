"""The methods that bring a quantized model closer to float, and the search among them."""
