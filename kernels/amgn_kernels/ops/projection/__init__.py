"""The linear layers in front of an attention op. On sparse graphs they are most of a layer's time."""
