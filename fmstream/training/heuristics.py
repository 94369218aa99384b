"""The statistical constants of training, each with what set it.

"The real sets" are those of docs/quality.md, and "the click log" that of docs/benchmarks.md.
"""

# Validation. 100,000 rows tell two epochs apart, and more would only be kept from training.
HOLDOUT_SHARE, MOST_HELD, FEWEST_HELD = 0.1, 100_000, 30
# Small data needs more rows to judge by, and gets them back by training again on all.
REFIT_SHARE = 0.25
REFIT_WORK = 2e7  # An epoch of this much work takes about a tenth of a second.
# To beat a constant, a model must gain this share of its loss, and the loss of so many rows
# besides, which the best of several epochs can gain by luck.
LEAST_GAIN, LUCK = 1e-3, 4

# Stopping. On the real sets, no loss fell again after two epochs without a gain.
MOST_EPOCHS, UNVALIDATED_EPOCHS = 50, 3
PATIENCE, LEAST_EPOCH_GAIN, PLAIN_HARM = 2, 5e-5, 0.01

# Learning-rate decay within an epoch, which stands in for averaging the last weights.
FINAL_RATE_SCALE = 0.05
TOP_UP_RATE_SCALE = 0.5  # A short epoch after a decayed one, which it must not undo.

# Divergence. In the units in which a model learns, a constant's mean loss is about 1 at most.
WILD_LOSS = 25
UNSTEADY = 3.0  # Times a constant's training loss: too near to divergence for the search to choose.

# The search. Work is counted in updates of one feature's 16 factors, of which a row costs 5 more.
SAMPLE_WORK, SEARCH_WORK, ROW_WORK = 16e6, 1.4e9, 5  # The search then takes some seconds at most.
MOST_TRIALS = 48
# From this share of the rows on, a sample's penalties are kept. A sixth of the click log's rows
# chose one four times too strong, which cost 0.2%.
WHOLE_SAMPLE = 0.5
FIRST_STRIDE, STRIDES = 3.0, (4.0, 2.0)
# A move must gain this share of the loss and this many standard errors, or it fits noise.
LEAST_MOVE_GAIN, LEAST_MOVE_ERRORS = 1e-4, 1.0
FREE_EPOCHS, EPOCH_PENALTY = 16, 0.004  # Past so many epochs, each doubling must gain this much.
# How far a value may move from its default. Where a strong penalty has silenced the factors
# their rate makes no difference, and must not drift to where another run would diverge.
FARTHEST_RATE, FARTHEST_PENALTY = 8, 300
# Stopping early makes up for a high rate or a weak penalty on a store's first night, and on none
# after it. So a store's rates never rise, and its penalties fall only so far. With a 300th of the
# penalty, a store was 1.7% behind a fresh model by day 40.
WEAKEST_IN_STORE = 2

# A second role for a column must win clearly, since every row then pays for it.
ROLE_EPOCHS, LEAST_ROLE_GAIN, LEAST_ROLE_ERRORS = 8, 1e-3, 3.0

# Batches. 500 steps in an epoch cost the real sets nothing. On the click log nor did batches of
# 4,000 rows, but 8,000 cost 1%.
BATCHES_IN_EPOCH, FEWEST_BATCH_ROWS, MOST_BATCH_ROWS = 500, 16, 4096
# The least inertia, as a multiple of a batch's bound on the curvature. Above a half the linear
# weights cannot diverge. Factors move each other's curvature, and did best on the click log at 4.
DAMPING, FACTOR_DAMPING = 0.8, 4.0

# Ids. Without a search, small data keeps them all, as its rare ids may carry the signal.
FEW_IDS, LARGE_MIN_COUNT, MOST_MIN_COUNT = 200_000, 5, 64
# One in so many of the ids that occur once trains the rare slot. With fewer that slot is noisy, and
# every new id scores with it.
ONE_OFF_DROPOUT = 2
# An id that was seen once leaves a store after 20 days without it, and one seen 100 times after 86.
ID_HALF_LIFE, STALE_COUNT = 10.0, 0.25
LONGEST_PAUSE = 21  # Days by which one gap between partitions can age an id.
FEWEST_PENDING = 200_000  # Ids without a slot whose counts a store keeps; or twice its slots.
