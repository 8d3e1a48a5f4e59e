"""Where a split's images are kept. `protocol.ImageSource` is the interface."""
