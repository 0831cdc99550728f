from .analysis import (
    AnnotationSet as AnnotationSet,
    CalibrationAnalyzer as CalibrationAnalyzer,
    CalibrationPair as CalibrationPair,
    CalibrationResult as CalibrationResult,
    HumanAnnotation as HumanAnnotation,
)
from .sampling import ReviewWorksheet as ReviewWorksheet, sample_for_review as sample_for_review
from .worksheet import ReviewItem as ReviewItem, read_worksheet as read_worksheet
