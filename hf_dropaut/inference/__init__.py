"""After training: a temperature, scale vectors, Monte Carlo inference and plain export."""

from .calibration.apply import Calibration, calibrate
from .export import export_plain
from .monte_carlo import mc_predict
from .rates import drop_rates
from .scale import fit_scale_vectors

__all__ = ["Calibration", "calibrate", "drop_rates", "export_plain", "fit_scale_vectors", "mc_predict"]
