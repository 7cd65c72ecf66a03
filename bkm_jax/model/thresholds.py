"""Every size at which the library changes from one algorithm to another, in one table.

Block sizes, which change only speed and memory, stand beside the code that uses them.
"""

# Holding the data.

STREAM_ABOVE_VALUES = 2**26
"""Feature values (256 MB). A larger cohort of slides stays on disk, if the fit allows that."""
SPARSE_ABOVE_CELLS = 2**22
"""Matrix cells. A smaller sparse matrix is quicker to use in dense form."""
SPARSE_BELOW_DENSITY = 0.25
"""The share of cells that are not zero. A fuller sparse matrix is also quicker in dense form."""
MEDIAN_SAMPLE_ROWS = 2048
"""Rows. A column in memory with no missing values takes its median from a sample, to save time."""
SPLIT_MODE_INSTANCES = 2**16
"""Instances. The mode of data split between processes is found on a sample that each can hold."""

# The pooled model.

MASS_SAMPLE_INSTANCES = 2**15
"""Instances. The mass matrix of larger data comes from a sample, which settles it well enough."""
MAX_BAG_KERNEL_CENTRES = 2560
"""Bags. With more, the bag kernel is centred on a sample: its eigenvectors take cubic time."""
COMPARE_ON_BAG_FEATURES = 256
"""Bag-level features. With more, poolings are compared on only this many, which is far quicker."""

# The search for the paper's model.

SCRATCH_ABOVE_INSTANCES = 2**17
"""Instances. With more, the kernel columns go to a temporary file, which bounds the memory."""
SCREEN_SAMPLE_INSTANCES = 2**15
"""Instances. With more, candidates are screened on this many, or on a tenth if that is more."""
HALVE_SCREEN_ABOVE_INSTANCES = 5000
"""Instances. With more, candidates are screened with half the centres, to save time."""
MIN_LEFT_OUT_GROUPS = 3
"""Groups of each class. Fewer are too few to leave out, so calibration uses the training bags."""
MIN_BAGS_WITH_PROPORTIONS = 5
"""Bags of each class, when the labels are proportions. Fewer are too few to calibrate on."""
START_SAMPLE_INSTANCES = 2**18
"""Instances. A mode that only starts and calibrates Gibbs chains is found on at most this many."""

# The chains.

COSTLY_SWEEP_INSTANCES = 4096
"""Instances. With more, a Gibbs run takes minutes, so it warms up less and gives up sooner."""
GIBBS_BUDGETS = {2**13: 2000, 2**15: 1000, 2**17: 500, float("inf"): 250}
"""For up to each number of instances, the most sweeps after warm-up. Large sweeps take long."""
JUMPS_ABOVE_INSTANCES = 2**14
"""Instances. With fewer, the paper's step changes the centres freely, and jumps are not needed."""
EARLY_CHECK_INSTANCES = 2**14
"""Instances. With more, Gibbs chains that may freeze their centres are first judged early."""
SINGLE_STAGE_INSTANCES = 2**15
"""Instances. With more, chains that may freeze are never lengthened: frozen moves cost far less."""
MANY_CHAINS = 64
"""Chains. This many start together in groups, so that short ones can be judged by nested R-hat."""
MAX_NESTED_DRAWS = 32
"""Draws in a chain. Many chains this short get nested R-hat, as plain R-hat needs long chains."""
FFT_ABOVE_TERMS = 17
"""Terms. A longer convolution of count distributions is quicker by FFT than term by term."""
