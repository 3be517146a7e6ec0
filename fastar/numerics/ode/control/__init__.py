"""Step-size controllers: `base` is their interface, which the other two modules implement."""
