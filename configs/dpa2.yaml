# DPA2: messages between atoms let it see beyond its cutoff, at several times the cost of DPA1.
model:
  type_map: [O, H]  # your elements
  descriptor:
    type: dpa2
    precision: float32
    seed: 1
    repinit:  # the initial features, from the longest list
      rcut: 6.0
      rcut_smth: 0.5
      nsel: auto
      axis_neuron: 12
      use_three_body: true
      three_body_rcut: 4.0
      three_body_rcut_smth: 3.5
      three_body_sel: auto
    repformer:  # the layers that pass messages
      rcut: 4.0
      rcut_smth: 3.5
      nsel: auto
      nlayers: 3
      g1_dim: 128
      g2_dim: 32
      # Attention is the costly part of a layer.
      update_g1_has_attn: false
      update_g2_has_attn: false
      update_g2_has_g1g1: false
      update_style: res_residual
      update_residual: 0.01
  fitting_net:
    neuron: [240, 240, 240]
    precision: float32
    seed: 1

learning_rate:
  type: cosine
  start_lr: 1e-3
  stop_lr: 1e-6
  warmup_steps: 1000

# Each weight moves from its start to its limit as the learning rate falls: forces first, then energies.
loss:
  start_pref_e: 0.02
  limit_pref_e: 1
  start_pref_f: 1000
  limit_pref_f: 1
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
