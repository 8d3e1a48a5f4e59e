"""The networks as PyTorch modules. `network.Network` builds any `Architecture`."""
