# FORWARD
from coursekit.figures.sweeps import plot_accuracy as plot_accuracy
