"""The one place that imports OpenCV, so that a missing system library gets a useful message."""

try:
    import cv2
except ImportError as error:
    if isinstance(error, ModuleNotFoundError):
        _cause = "OpenCV is not installed"
    elif "libGL" in str(error):
        _cause = "OpenCV's desktop build needs libGL, which this machine lacks"
    else:
        _cause = "OpenCV could not be loaded"
    raise ImportError(
        f"{_cause} ({error}). Its headless build needs no system libraries:\n"
        "    pip uninstall -y opencv-python\n"
        "    pip install --force-reinstall --no-deps opencv-python-headless"
    ) from error

__all__ = ["cv2"]
