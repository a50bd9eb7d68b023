# DPA4C-Mini: one step of neighbours, with a cost that does not grow with the number of elements.
# docs/models.md lists the other sizes.
model:
  type_map: [O, H]  # your elements
  descriptor:
    type: dpa4c
    rcut: 6.0
    channels: 32  # the first thing to lower for speed, down to 8
    lmax: 2
    precision: float32
    seed: 1
  fitting_net:
    neuron: [192, 192, 192]
    resnet_dt: false
    activation_function: silu
    precision: float32
    seed: 1

learning_rate:
  type: wsd  # constant until the last steps
  start_lr: 1e-3
  stop_lr: 1e-6
  warmup_steps: 100

optimizer:
  type: HybridMuon
  weight_decay: 0.001

# Absolute errors, with fixed weights.
loss:
  loss_func: mae
  f_use_norm: true
  start_pref_e: 20
  limit_pref_e: 20
  start_pref_f: 20
  limit_pref_f: 20
  # If the data has virials, these teach the model the pressure:
  # start_pref_v: 5
  # limit_pref_v: 5

training:
  training_data:
    systems: [data/train]  # searched for deepmd/npy systems
    batch_size: auto  # as many frames as make up 32 atoms
  validation_data:
    systems: [data/valid]
    numb_btch: 10
  numb_steps: 1000000
  seed: 1
  gradient_max_norm: 5
