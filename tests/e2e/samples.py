"""Prompts for measuring the token estimate. They were written by a model for this purpose."""

# Served with their counts, for submeter to learn from.
LESSONS = [
    "How does a refrigerator keep food cold?",
    "Write a short note to my landlord. The kitchen tap has been dripping since Monday, and I am home after five.",
    (
        "I have two days in Lisbon with my father, who cannot walk far. He likes trains, old bookshops and grilled fish. "
        "Suggest a relaxed plan for each day, and tell me what to book ahead."
    ),
    "Explain the difference between a process and a thread to a first-year student.",
    "请用中文解释为什么冬天的白天比夏天短。",
    "我下个月要搬到另一个城市工作，请用中文帮我列出搬家之前需要办理的事情，并说明先后顺序。",
    "初めて猫を飼います。家に迎える前に準備しておく物を、日本語で教えてください。",
    "주말에 가족과 함께 만들 수 있는 간단한 요리를 한국어로 추천해 주세요.",
]

# Served without their counts.
TESTS = {
    "English": [
        "Why do leaves change colour in autumn?",
        "Give me three ideas for a rainy afternoon with a six-year-old.",
        "My bread comes out dense, and the crust is pale. I bake it at 190 degrees for 35 minutes. What is going wrong?",
        "Write a polite reply that declines a meeting on Thursday and offers Friday morning instead.",
        (
            "Our nightly database backup took 20 minutes in March and now takes three hours, though the data has only "
            "doubled. List the likely causes, most probable first, and say how to check each of them."
        ),
        (
            "Summarise this for a busy reader. The council voted on Tuesday to close the old bridge to cars for eighteen "
            "months. Buses and bicycles may still cross. Shopkeepers on the east bank fear that they will lose trade, "
            "and have asked for free parking near the market while the repairs last."
        ),
        "Tell a story about a lighthouse keeper who finds a locked box on the beach.",
        "What are the advantages and disadvantages of photovoltaic installations on north-facing roofs?",
    ],
    "CJK": [
        "请用中文介绍一下绿茶和红茶的区别。",
        "我每天晚上都睡不好，白天上班没有精神。请用中文给我一些容易做到的建议。",
        (
            "请用中文总结下面这段话：市图书馆从下周起延长开放时间，工作日晚上十点闭馆。周末将增加儿童阅读活动，"
            "家长可以提前在服务台报名，名额有限，先到先得。"
        ),
        "请用中文写一个关于小狐狸在雪地里找朋友的故事。",
        "来週の会議を金曜日の午後に変更したいです。取引先に送る丁寧なメールを日本語で書いてください。",
        "自転車のタイヤがすぐに空気が抜けてしまいます。考えられる原因と直し方を日本語で説明してください。",
        "처음으로 등산을 가려고 합니다. 무엇을 준비해야 하는지 한국어로 알려 주세요.",
        "전기 요금이 지난달보다 두 배나 많이 나왔습니다. 원인을 찾는 방법을 한국어로 설명해 주세요.",
    ],
}
