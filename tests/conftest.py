from dptrain.compile.options import use_lasting_cache

use_lasting_cache()
