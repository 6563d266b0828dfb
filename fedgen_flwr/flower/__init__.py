"""FedGen on Flower: the engines, FedGen inside another app, and measuring another app."""
