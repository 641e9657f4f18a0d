"""What a model is for. A task feeds the model, reads its outputs, and scores and draws the answers.

classes, detections, masks, poses, values   one task each, behind the interface in `task`
usage                                       finds a model's task, labels and normalisation
spec                                        what a release records of a task; needs no NumPy
"""
