# DPA3: the largest model, with features on angles. Its cost grows as the sixth power of a_rcut.
model:
  type_map: [O, H]  # your elements
  descriptor:
    type: dpa3
    precision: float32
    activation_function: silut:10.0  # SiLU, bounded above 10
    seed: 1
    repflow:
      nlayers: 6  # the first thing to lower for speed
      n_dim: 128
      e_dim: 64
      a_dim: 32
      e_rcut: 6.0
      e_rcut_smth: 5.3
      e_sel: auto
      a_rcut: 4.0
      a_rcut_smth: 3.5
      a_sel: auto
      # Angles read only the leading channels of their atom and edges.
      a_compress_rate: 1
      a_compress_e_rate: 2
      a_compress_use_split: true
      smooth_edge_update: true  # without it the energy jumps at a_rcut
      edge_init_use_dist: true
      use_exp_switch: true
  fitting_net:
    neuron: [240, 240, 240]
    activation_function: silut:10.0
    precision: float32
    seed: 1

learning_rate:
  type: cosine
  start_lr: 1e-3
  stop_lr: 1e-6
  warmup_steps: 1000

# Each weight moves from its start to its limit as the learning rate falls: forces first, then energies.
loss:
  start_pref_e: 0.2
  limit_pref_e: 20
  start_pref_f: 100
  limit_pref_f: 60
  # If the data has virials, these teach the model the pressure:
  # start_pref_v: 0.02
  # limit_pref_v: 1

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
