"""Test samples: read as people keep them, and packed as a release carries them.

samples                                  the one form that everything else uses
reading                                  finds out what `--data` is, and calls one of the next line
arrays, table, coco, yolo, voc, masks    one layout each
files, annotations                       what those share
packing, stored                          to and from a release's file
"""
