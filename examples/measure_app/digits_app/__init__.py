"""An ordinary Flower app. In the folder above: flwr run . --stream"""
