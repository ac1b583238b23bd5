"""Run torchvision's transforms, which ignore or misread NumPy arrays, on declared data.

Nothing here imports torchvision before the user has.

steps      says what the steps of a pipeline are, and what they take
pictures   turns an image field's arrays into Pillow images and tensors, and back
pipelines  wraps a pipeline, so that it gets its images in the form that it was written for
guard      raises where a step would still ignore or misread an array, as inside the user's own function
"""
