"""The cross-validated AUC of boosted trees on numeric and categorical columns."""

import numpy as np

from pyg_fair_impute.core.categories import MAX_TREE_CODES

_FOLD_COUNT = 2
_ENCODING_FOLD_COUNT = 5
_MIN_SAMPLES_PER_LEAF = 20


def compute_cross_validated_auc(
    numbers: np.ndarray, codes: np.ndarray, target: np.ndarray, rng: np.random.Generator
) -> float:
    """Return the mean test AUC of stratified folds.

    Args:
        numbers: [N, F], the numeric columns.
        codes: [N, C], the categorical columns, numbered from the most frequent category.
        target: [N], True for the smaller class. The rows must be sorted by class, and shuffled
            within it, because the folds take them in turn.
        rng: Seeds the trees.
    """
    # These are slow to import.
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    # The trees cannot split on a rare category, so such a column is target-encoded as well.
    encoded_columns = [column for column in codes.T if _has_rare_category(column)]
    tree_codes = codes.clip(max=MAX_TREE_CODES)
    aucs = []
    for fold in range(_FOLD_COUNT):
        is_test = np.arange(len(target)) % _FOLD_COUNT == fold
        encodings = [_encode_by_target(column, target, is_test) for column in encoded_columns]
        x = np.column_stack([tree_codes, numbers, *encodings])
        classifier = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_iter=50,
            # A leaf larger than the smaller class could not isolate it.
            min_samples_leaf=min(_MIN_SAMPLES_PER_LEAF, max(1, target[~is_test].sum() // 2)),
            # A rare class has a tiny Hessian, which makes unregularized Newton steps diverge.
            l2_regularization=1.0,
            categorical_features=np.arange(x.shape[1]) < codes.shape[1],
            early_stopping=False,
            random_state=int(rng.integers(2**32)),
        )
        classifier.fit(x[~is_test], target[~is_test])
        aucs.append(roc_auc_score(target[is_test], classifier.decision_function(x[is_test])))
    return float(np.mean(aucs))


def _has_rare_category(codes: np.ndarray) -> bool:
    """Return whether a category is merged with others, or may be too small for a leaf in a fold."""
    counts = np.bincount(codes)
    is_rare = (counts > 0) & (counts < 2 * _FOLD_COUNT * _MIN_SAMPLES_PER_LEAF)
    return len(counts) > MAX_TREE_CODES or bool(is_rare.any())


def _encode_by_target(codes: np.ndarray, target: np.ndarray, is_test: np.ndarray) -> np.ndarray:
    """Return the smoothed mean of ``target`` over the training rows of each row's category.

    A training row's mean excludes its own inner fold, or the trees would learn its own target.
    """
    is_train = ~is_test
    inner_fold = np.where(is_test, -1, is_train.cumsum() % _ENCODING_FOLD_COUNT)
    prior, category_count = target[is_train].mean(), codes.max() + 1
    encoding = np.empty(len(codes))
    for fold in range(-1, _ENCODING_FOLD_COUNT):
        is_encoded = inner_fold == fold
        is_source = is_train & ~is_encoded
        totals = np.bincount(codes[is_source], target[is_source], category_count)
        counts = np.bincount(codes[is_source], minlength=category_count)
        encoding[is_encoded] = ((totals + prior) / (counts + 1))[codes[is_encoded]]
    return encoding
