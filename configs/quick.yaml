# A model for 1090 frames with energy, force, virial.
model:
  type_map: ["O", "H"]
  repulsive_core: true  # ZBL where atoms come closer than in the data; LAMMPS takes a .pt2
  initial_output_scale: 0.1
  descriptor:
    type: dpa4c
    channels: 32
    lmax: 4  # high degrees matter most in metals
    radial_modes: 2
    rcut: 5.0  # Å
    n_radial: 10
    precision: float32
    seed: 1
  fitting_net:
    neuron: [64, 64]
    resnet_dt: false
    activation_function: silu
    precision: float32
    seed: 1

optimizer:
  type: HybridMuon  # reaches an error in far fewer steps than Adam
  momentum: 0.97
  lr_adjust_coeff: 0.36
  adam_beta1: 0.95
  adam_beta2: 0.99
  weight_decay: 0.01

learning_rate:
  type: wsd  # warm up, hold, decay
  start_lr: 0.0045  # halve it for ten times the steps
  stop_lr: 1.0e-6
  warmup_ratio: 0.02
  decay_phase_ratio: 0.7
  decay_type: linear

loss:
  loss_func: mae  # so that quiet frames count beside hot ones
  f_use_norm: true
  # Each weight moves from its start to its limit as the learning rate falls.
  start_pref_e: 2
  limit_pref_e: 8
  start_pref_f: 1
  limit_pref_f: 1
  start_pref_v: 0.5
  limit_pref_v: 1

training:
  training_data:
    systems: ["data/train"]
    batch_size: atoms:128  # as many frames as fit, or one
  validation_fraction: 0.05  # held out at random, from every config_type
  numb_steps: 8700
  disp_freq: 400
  disp_avg: true
  seed: 1
