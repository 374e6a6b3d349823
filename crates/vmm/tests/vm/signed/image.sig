trestle image 1
­v¸ã€è3^8pc
Øú±;¹œ$Ú¶eÁ?˜p3y5¡>¶(¬Y?®ý}™>NÜVÒhõ<gk_”š