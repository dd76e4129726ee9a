"""Images with boxes, masks and keypoints in files of annotations."""

from ingest.sources.formats.detection import coco, voc, yolo

FORMATS = [coco.FORMAT, yolo.FORMAT, voc.FORMAT]
