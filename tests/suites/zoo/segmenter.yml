# Fast-SCNN, with dropout and the usual augmentation.
iters: 1000
model: {type: FastSCNN, num_classes: 19, enable_auxiliary_loss: false}
train_dataset:
  transforms:
    - {type: ResizeStepScaling, min_scale_factor: 0.5, max_scale_factor: 2.0, scale_step_size: 0.25}
    - {type: RandomPaddingCrop, crop_size: [1024, 1024]}
    - {type: RandomHorizontalFlip}
    - {type: RandomDistort}
    - {type: Normalize}
optimizer: {type: SGD, momentum: 0.9}
lr_scheduler: {type: PolynomialDecay, learning_rate: 0.01, end_lr: 0, power: 0.9}
loss: {types: [type: DiceLoss], coef: [1]}
