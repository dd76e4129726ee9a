"""Images with boxes, masks and keypoints in files of annotations.

A format only parses its files. `images` finds and accounts for the images, `objects` makes the
source, and `classes` gives all splits one class map.
"""

from ingest.sources.formats.detection import coco, cvat, labelme, voc, yolo

FORMATS = [coco.FORMAT, yolo.FORMAT, voc.FORMAT, cvat.FORMAT, labelme.FORMAT]
