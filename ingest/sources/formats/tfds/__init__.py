"""TensorFlow Datasets, and the TFRecord and ArrayRecord files that it writes."""
