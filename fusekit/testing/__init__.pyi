from .adapters import check_adapter as check_adapter
from .decoders import check_decoder as check_decoder
from .encoders import check_encoder as check_encoder
from .fusions import check_fusion as check_fusion
from .ocr import check_ocr as check_ocr
from .sources import check_source as check_source
from .tasks import check_task as check_task
from .vectors import check_vectors as check_vectors
