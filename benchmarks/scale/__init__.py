"""Each feature through each interface, on synthetic collections of several sizes."""
